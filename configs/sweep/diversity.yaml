# After node.yaml: RL on math alone against the paper's mix of math, science and code, for equally many steps.
out: runs/sweeps/diversity
settings:
  math_only: steps=300 data=BytedTsinghua-SIA/DAPO-Math-17k problems.drop_duplicates=true
  diverse: steps=300
