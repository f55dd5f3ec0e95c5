"""Refusing work that cannot fit, before the system kills it."""

from ternkit._base.errors import require


def require_memory(needed: int, advice: str) -> None:
    import psutil
    from rich.filesize import decimal

    present = psutil.virtual_memory().total
    shortage = f"this needs at least {decimal(needed)}, but the machine has {decimal(present)}"
    require(needed <= present, f"{shortage}; {advice}")
