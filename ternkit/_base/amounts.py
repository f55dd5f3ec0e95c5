"""Sizes and counts, as people read them."""


def file_size(size: int) -> str:
    """A number of bytes, such as `812 bytes`, `6.3 kB` or `1.2 GB`."""
    from rich.filesize import decimal

    return decimal(size)


def amount(count: int) -> str:
    """A count, such as `812`, `6,300`, `135 M` or `2.41 B`."""
    rounded = float(f"{count:.3g}")
    if rounded >= 1e9:
        return f"{rounded / 1e9:g} B"
    return f"{rounded / 1e6:g} M" if rounded >= 1e6 else f"{count:,}"
