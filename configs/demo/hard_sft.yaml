# After configs/demo/sft.yaml: the cold start of the harder tier. Every other example shows a typical mistake.
data: demo:hard_sft
out: runs/hard/sft
