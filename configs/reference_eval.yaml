# After an evaluation config: the part of reference.yaml that applies to eval.py.
grader:
  strict: true
tools:
  max_calls_per_turn: 1
  max_output_chars: 256
