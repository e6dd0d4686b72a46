# After configs/demo/rl.yaml and configs/demo/arpo.yaml: AEPO's four changes.
branching:
  pre_monitor: true
  streak_penalty: 0.05
loss:
  objective: entropy_balanced
  entropy_advantage: 0.2
