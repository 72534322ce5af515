"""Health checks, failure verdicts and stacks."""
