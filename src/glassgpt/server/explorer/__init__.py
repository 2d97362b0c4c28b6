"""The explorer: a static page, and the routes that give it its numbers. The page itself does no model arithmetic."""

from glassgpt.server.explorer.routes import router

__all__ = ["router"]
