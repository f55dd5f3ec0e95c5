"""The packed product beside the dense f16 one, with the weights in memory and in cache."""

from itertools import product

from common import Targets, ternkit_json

if __name__ == "__main__":
    targets = Targets()
    for cold, m, n in product((True, False), (2560, 6912), (1, 8, 64, 512)):
        sizes = ["--m", m, "--k", 2560, "--n", n, *(["--cold", "--iter", 5] if cold else ["--inner", 1 + 64 // n])]
        (row,) = ternkit_json(
            "layer_bench", "--op", "matmul_q_i8", "--against-op", "matmul", "--f16", "--threads", 2, *sizes
        )
        rates = f"{row['ms']:.3g} ms, {row['gflops']:.0f} GFLOPS, {row['bandwidth_share']:.0%} of bandwidth"
        targets.at_least(f"{m}x2560, n={n}, {'cold' if cold else 'warm'} ({rates})", row["speedup"], 4 if n == 1 else 1)
    targets.finish()
