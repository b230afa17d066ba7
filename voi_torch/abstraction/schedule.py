"""When the next refit is due. Intervals grow with the data, as the cost of a refit does."""

LEAST_INTERVAL = 250
WATCH_INTERVAL = 4000
_LEAST_WARM_UP_INTERVAL = 100


def next_refit(
    steps: int, quiet: int, warming_up: bool, forgetting: float | None, changed_at: int = 0
) -> int:
    """Return the step of the refit after the one at ``steps``.

    Args:
        quiet: How many refits in a row found nothing to change.
        warming_up: A warm-up can end only at a refit, so it has them more often.
        changed_at: The step at which the task last changed. The intervals grow anew from there.
    """
    age = steps - changed_at
    interval = age // 10 if warming_up else age * min(2 ** min(quiet, 4), 10) // 5
    if forgetting is not None:
        interval = min(interval, int(0.2 / (1 - forgetting)))
    return steps + max(interval, _LEAST_WARM_UP_INTERVAL if warming_up else LEAST_INTERVAL)


def least_batch_interval(steps: int, width: int) -> int:
    """Return the fewest steps between refits when they arrive ``width`` at a time.

    A refit costs as much as some hundred calls of a wide native environment.
    """
    return min(max(LEAST_INTERVAL, min(6 * width, 2000)) * width, 5 * steps)
