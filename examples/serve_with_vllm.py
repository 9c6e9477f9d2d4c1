"""Generates with vLLM, whose plugin mechanism finds autogemm. It needs vLLM and a GPU.

python examples/serve_with_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], additional_config={"autogemm": True}, max_num_batched_tokens=2048)
    (answer,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=8))
    print(answer.outputs[0].text)
