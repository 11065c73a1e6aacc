"""The implementations that stand on FSDP, vLLM and Ray."""
