from dataclasses import asdict

import click

from ternkit._base import TernkitError
from ternkit._plugins.backends import open_backend
from ternkit.cli import _options
from ternkit.cli._output import print_json


@click.command("verify", epilog="Example: ternkit verify smol.nnmodel HuggingFaceTB/SmolLM2-135M-Instruct")
@click.argument("model")
@click.argument("src")
@click.option("--no-runtime", is_flag=True, help="Do not start transformers, llama.cpp or onnxruntime.")
@_options.device
@_options.as_json
def command(
    model: str, src: str, no_runtime: bool, backend: str, threads: int | None, device: str | None, as_json: bool
) -> None:
    """Check that MODEL has the weights, token ids, chat template and logits of SRC.

    Each is also checked in the runtime that its format comes from, if that is installed. The status is 1 if anything
    differs by more than rounding explains.
    """
    from ternkit._verify import verify  # Jinja would slow every other verb's start

    rows: list[dict[str, str]] = []
    for pair, finding in verify(model, src, open_backend(backend, threads, device), threads, not no_runtime):
        if not as_json:
            if not rows or pair != rows[-1]["pair"]:
                click.echo(click.format_filename(pair))
            click.echo(f"  {finding.check:13}  {finding.result:11}  {finding.detail}".rstrip())
        rows.append({"pair": pair, **asdict(finding)})
    fault = next((row for row in rows if row["result"] == "differs"), None)
    if as_json:
        print_json({"passed": not fault, "verdict": _verdict(rows), "checks": rows})
    else:
        click.echo(f"Verdict: {_verdict(rows)}")
    if fault:
        raise TernkitError("{pair}: {check}: {detail}".format_map(fault))


def _verdict(rows: list[dict[str, str]]) -> str:
    """One sentence for all the findings."""

    def checks(result: str) -> str:
        return ", ".join(dict.fromkeys(row["check"] for row in rows if row["result"] == result))

    if checks("differs"):
        verdict = f"the two differ in {checks('differs')}"
    else:
        verdict = "the two agree" + (", up to rounding" if checks("close") else "")
    return f"{verdict}; left unchecked: {checks('not checked')}." if checks("not checked") else f"{verdict}."
