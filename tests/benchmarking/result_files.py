"""Small result files, as pytest-benchmark writes them."""

import json

import numpy as np


def noisy(median, *, noise=0.004, count=80, seed=0):
    return (median * np.exp(np.random.default_rng(seed).normal(0, noise, count))).tolist()


def plain_document(samples_by_name, *, cpu="Some CPU", data=True):
    def stats(samples):
        q1, median, q3 = np.percentile(samples, [25, 50, 75]).tolist()
        summary = {"median": median, "q1": q1, "q3": q3, "rounds": len(samples), "iterations": 1}
        return {**summary, "mean": np.mean(samples), "stddev": np.std(samples), **({"data": samples} if data else {})}

    return {
        "machine_info": {"node": "box", "python_version": "3.12.1", "cpu": {"brand_raw": cpu}},
        "commit_info": {"id": "a" * 40, "time": "2026-01-02T03:04:05+00:00", "dirty": False},
        "benchmarks": [
            {"group": None, "name": name, "fullname": name, "extra_info": {}, "stats": stats(samples)}
            for name, samples in samples_by_name.items()
        ],
        "datetime": "2026-01-02T04:00:00+00:00",
        "version": "5.1.0",
    }


def write_plain(path, samples_by_name, **options):
    path.write_text(json.dumps(plain_document(samples_by_name, **options), indent=1))
    return path
