# After node.yaml: a cold start on ReTool's stitched transcripts against one on real trajectories, with no RL.
out: runs/sweeps/stitched
prepare: []
sft: configs/sft/qwen3_4b.yaml checkpoint.keep=1
rl: null
settings:
  stitched: data=JoeYing/ReTool-SFT
  real: ""
