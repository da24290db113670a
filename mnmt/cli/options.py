"""Options that several commands take."""

from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="fp32, bf16, fp16, or auto for what is fast on the device.")]
