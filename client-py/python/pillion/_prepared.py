from __future__ import annotations

from . import _native
from ._pending import Pending
from ._request import Request
from ._result import Result
from ._watcher import Watcher


class Prepared:
    """A call whose inputs and outputs are bound, from `Model.prepare`.

    Each run reads what the inputs hold then, and writes over the places given in `out`.
    """

    def __init__(self, native: _native.Prepared, request: Request, watcher: Watcher) -> None:
        self._native, self._request, self._watcher = native, request, watcher
        self._run, self._given = native.run, request.given

    def run(self) -> Result:
        """Runs the model, and waits for its answer."""
        if self._request.producers:
            self._request.follow_producers()
        result = self._run()
        if self._given:
            result.update(self._given)
        return result

    def submit(self) -> Pending:
        """Starts a run, and does not wait. Until it is done, leave its tensors alone."""
        self._request.follow_producers()
        return Pending(self._native.submit(), self._request, self._watcher)

    async def run_async(self) -> Result:
        """`run` for asyncio. Cancelling the task cancels the request."""
        return await self.submit()
