# GRPO with LoRA on DAPO-Math-17k, on 4 accelerators.
name: lora-qwen3-4b
config: ../configs/lora_qwen3_4b.yaml
resources: {nodes: 1, devices_per_node: 4, time: "24:00:00"}
