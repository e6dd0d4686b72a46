# After an RL recipe: what the released code does, where that moves the numbers. docs/paper.md compares the two.
grader:
  strict: true
tools:
  max_calls_per_turn: 1
  max_output_chars: 256
reward:
  tool_bonus: "off"
loss:
  importance_cap: null
