"""The OpenAI API and the explorer page, on FastAPI and uvicorn."""
