# After rl.yaml: one run of a question. It scores itself at its end, which saves starting eval.py.
steps: 60
validation:
  data: runs/lab/data/test.jsonl
  n: 4
  every: 1000
log:
  report_seconds: null  # the sweep draws one report for all
