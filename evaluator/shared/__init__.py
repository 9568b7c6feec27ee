"""What more than one of the evaluator's processes uses."""
