"""What the suites share: worker processes, rounds, test data and the result file."""
