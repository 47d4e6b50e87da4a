"""From a job to its result: one file for each kind of job, and the steps that they share."""
