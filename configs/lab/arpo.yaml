# Eight rollouts from the prompt, against four and up to four that branch off after a tool's answer.
# ARPO finds branching better, at fewer calls.
out: runs/lab/questions/arpo
primary: validation/test/avg@4
settings:
  grpo: ""
  arpo: branching.root_share=0.5
metrics: [accuracy, branches, total_tool_calls, generated_tokens]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
