"""From a job to its result: reproduce, shrink, confirm and find cures, on one stack or several."""
