"""The jobs that a candidate gets, the baselines' times, and the decision."""
