# After configs/demo/rl.yaml: ReTool's tags and reward, and PPO. docs/methods.md has the commands.
tools:
  protocol: retool
batch:
  problems: 24
  samples: 1
reward:
  tool_bonus: "off"
  overlong_buffer: 0
advantage:
  estimator: gae
critic:
  lr: 2.0e-5
  warmup_steps: 1
