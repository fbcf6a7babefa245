description: Starts LiteLLM in front of the scripted upstream, and tests it from both sides.

extends: gateway
target:
  url: http://127.0.0.1:4000
  launch: >-
    LITELLM_MASTER_KEY="$OPENAI_API_KEY" LITELLM_LOCAL_MODEL_COST_MAP=True
    litellm --host 127.0.0.1 --port 4000 --model hosted_vllm/scripted --api_base http://127.0.0.1:9100/v1
