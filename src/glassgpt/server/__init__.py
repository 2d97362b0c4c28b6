"""The OpenAI completions API and the explorer page, on FastAPI and uvicorn."""
