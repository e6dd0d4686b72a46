# After configs/demo/rl.yaml: ARPO's tags, reward and branching. docs/methods.md has the commands.
tools:
  protocol: arpo
branching:
  root_share: 0.5
reward:
  outcome: arpo
  tool_bonus: "off"
  overlong_buffer: 0
loss:
  clip_high: 0.2
  dual_clip: 3.0
