"""A team's own checks. They run in a process of their own, so that none can harm the run."""
