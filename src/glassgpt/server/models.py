"""The models being served. A request chooses among them by name, and can never load one."""

import reprlib
from typing import Annotated

from fastapi import Depends
from starlette.requests import Request

from glassgpt.server.errors import ApiError
from glassgpt.server.worker import Worker


class Workers(dict[str, Worker]):
    def pick(self, name: str | None) -> Worker:
        """The named model's worker or, without a name, the first."""
        if not name:
            return next(iter(self.values()))
        if name not in self:
            message = f"the model {reprlib.repr(name)} is not served here; choose from {', '.join(self)}"
            raise ApiError(404, message, "model", "model_not_found")
        return self[name]


async def _workers(request: Request) -> Workers:
    if request.method == "POST" and "model" in request.query_params:  # or the first model would answer
        raise ApiError(400, "name the model in the body, not in the address", "model")
    return request.app.state.workers


Served = Annotated[Workers, Depends(_workers)]  # the type of a route's parameter that receives them
