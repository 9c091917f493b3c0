"""The built-in launch scripts."""

from pathlib import Path

SCENARIO = Path(__file__).with_name("scenario.sh")
GB200 = Path(__file__).with_name("gb200.sh")
MEGATRON = Path(__file__).with_name("megatron.sh")
DEEPSEEK = Path(__file__).with_name("deepseek.sh")
CLASSIC_GPT = Path(__file__).with_name("gpt.sh")
SHIPPED_BASELINES = Path(__file__).with_name("baselines")  # in a checkout, a link to the top-level folder
