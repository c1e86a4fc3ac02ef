"""Which way a fit goes."""

from collections.abc import Callable, Sequence
from typing import Any

from pilr.inference.data.measurements import Readings
from pilr.inference.fullspace.tuning import Candidates
from pilr.regression.fitting import free, norm
from pilr.regression.fitting.prepared import Declined, Unfollowed
from pilr.regression.fitting.request import Fitted, Request
from pilr.regression.fitting.validation import Split, validated_runs


def fitted(request: Request, data: Readings, runs: Any, splits: Sequence[Split], tick: Callable[[], object]) -> Fitted:
    """In the free values, if the problem is of that kind, and else under the norm."""
    request = request._replace(last=None) if splits else request  # that fit has seen the readings that are held out
    if splits and runs is not None:

        def unsplit(data: Readings, runs: Any, candidates: Candidates) -> Fitted:
            return fitted(request._replace(candidates=candidates), data, runs, (), tick)

        best, scores = validated_runs(unsplit, data, runs, request.candidates, splits)
        data, runs = (data, runs) if request.refit else (data.take(splits[0][0]), runs[splits[0][0]])
        return unsplit(data, runs, best)._replace(scores=scores)
    try:
        exact = free.fitted(request, data, runs, splits, tick)
        return norm.relaxed(request, exact, data, tick) or exact
    except Declined as declined:
        reason, may_step = str(declined), not isinstance(declined, Unfollowed)
    free.hand_over(request, reason)
    return norm.fitted(request._replace(may_step=may_step), data, runs, splits, tick)
