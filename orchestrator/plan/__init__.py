"""Facts and probe results to a plan with reasons. No I/O."""
