"""Seeded traffic and servers: small, odd and crowded, so that every rule is met often."""

import random


def random_case(seed):
    """Rows, and the arguments of a `Server` whose pool is a few times the longest request."""
    rng = random.Random(seed)
    size = rng.choice([1, 2, 3, 4, 5, 7, 8, 16, 16, 24, 33, 64])
    rows = random_rows(rng, size)
    return rows, random_server(rng, size, rows)


def offload_case(seed):
    """Crowded traffic with full attention, and a CPU tier of one to six times the pool."""
    rng, rows, server = _crowded_case(seed, ["full"])
    return rows, server | {"offload_blocks": int(server["num_blocks"] * rng.uniform(1, 6))}


def drafting_case(seed):
    rng, rows, server = _crowded_case(seed, ["full"] + ["sliding:64"] * (seed % 3 == 0))
    seqs = min(server["max_num_seqs"], 64)  # vLLM wants room in a step for every request's drafts.
    return rows, server | {"speculative_tokens": rng.randint(1, 5), "max_num_seqs": seqs}


def _crowded_case(seed, groups):
    rng = random.Random(seed)
    rows = random_rows(rng, 16)
    longest = max(len(row["prompt_token_ids"] + row["output_token_ids"]) for row in rows)
    server = {
        "groups": groups,
        "block_size": 16,
        "num_blocks": int((longest // 16 + 3) * len(groups) * rng.uniform(1.2, 4)),
        "max_num_seqs": rng.choice([4, 8, 256]),
        "max_num_batched_tokens": rng.choice([512, 8192]),
        "max_loras": 16,
        "async_scheduling": rng.random() < 0.5,
        "step_seconds": 0.01,
        "token_seconds": 0.00005,
    }
    return rng, rows, server


def random_rows(rng, size):
    """Conversations, retries, edits and questions about shared documents."""

    def tokens(most_blocks):
        is_aligned = rng.random() < 0.2
        count = (
            size * rng.randint(1, most_blocks) if is_aligned else rng.randint(1, most_blocks * size)
        )
        return rng.choices(range(10, 5000), k=count)

    documents = [tokens(14) for _ in range(rng.randint(1, 4))]
    loras = rng.choice([[0], [0], [0, 1, 2], [1, 2, 3, 4]])
    gap, reply = rng.choice([None, 0.002, 0.01, 0.03, 0.2, 1.5]), rng.choice([1, 3, 10, 20])
    turns, rows, now = rng.choice([0.3, 0.5, 0.8]), [], 0.0
    for number in range(rng.randint(10, 60)):
        row = {"id": f"r{number}", "prompt_token_ids": rng.choice(documents) + tokens(3)}
        row["output_token_ids"] = tokens(reply) if rng.random() < 0.93 else []
        if lora := rng.choice(loras):
            row |= {"lora_name": f"lora{lora}", "lora_int_id": lora}
        if rng.random() < 0.05:
            row["cache_salt"] = "tenant"
        earlier = rng.choice(rows[-rng.choice([1, 3, 20]) :] or [row])
        said, chance = earlier["prompt_token_ids"] + earlier["output_token_ids"], rng.random()
        follow_up = earlier | {"id": row["id"]}
        if chance < turns and len(said) < 50 * size:
            row = follow_up | {
                "prompt_token_ids": said + tokens(2),
                "output_token_ids": tokens(reply),
            }
        elif chance > 0.92:
            row = follow_up
        elif chance > 0.84:
            cut = said[: rng.randint(1, len(said))]
            row = follow_up | {"prompt_token_ids": cut + rng.choice([[], tokens(2)])}
        if gap:
            now += rng.expovariate(1 / gap) * (rng.random() < 0.8)
            row["timestamp"] = round(now, 3)
        rows.append(row)
    return rows


def random_server(rng, size, rows):
    def sliding():
        return f"sliding:{max(2, rng.choice([rng.randint(2, 6 * size), size * rng.randint(1, 5)]))}"

    groups = rng.choice(
        [
            ["full"] * rng.randint(1, 2),
            ["full", *[sliding()] * rng.randint(1, 3)],
            ["full", *["recurrent"] * rng.randint(1, 3)],
            ["full", rng.choice([sliding(), "recurrent"])],
            ["full", sliding(), rng.choice([sliding(), "recurrent"])],
            [rng.choice([sliding(), "recurrent"]) for _ in range(rng.randint(1, 2))],
        ]
    )
    rng.shuffle(groups)
    longest = max(len(row["prompt_token_ids"] + row["output_token_ids"]) for row in rows)
    blocks = sum(3 if group == "recurrent" else longest // size + 1 for group in groups)
    budget = rng.choice([rng.randint(2, 3 * size), rng.randint(2, 12 * size), 8192])
    is_hybrid = set(groups) != {"full"}
    return {
        "groups": groups,
        "block_size": size,
        "num_blocks": int(blocks * rng.choice([0.8, 1, 1, 1.2, 1.5, 2, 3, 8])) + 2,
        "max_num_seqs": min(budget, rng.choice([1, 2, 3, 8, 256, 256])),
        "max_num_batched_tokens": budget,
        "max_loras": rng.choice([1, 2, 16]),
        "prefix_cache_retention_interval": rng.choice(
            [0, 0, None, size * rng.randint(1, 7) * is_hybrid]
        ),
        "step_seconds": rng.choice([0.01, 0.003]),
        "token_seconds": rng.choice([0.00005, 0.0, 0.001]),
    }


def chat_rows(count, seed=0):
    """Conversations of up to six turns under eight system prompts, at six requests a second."""
    rng, rows, opened = random.Random(seed), [], 0.0

    def tokens(least, most):
        return rng.choices(range(10, 32_000), k=rng.randint(least, most))

    systems = [tokens(300, 900) for _ in range(8)]
    while len(rows) < count:
        now = opened = opened + rng.expovariate(6 / 3.5)
        said = rng.choice(systems)
        for _ in range(rng.randint(1, 6)):
            prompt, output = said + tokens(20, 200), tokens(30, 300)
            times = {"id": f"r{len(rows)}", "timestamp": round(now, 3)}
            rows.append(times | {"prompt_token_ids": prompt, "output_token_ids": output})
            said, now = prompt + output, now + rng.uniform(6, 30)
    return sorted(rows[:count], key=lambda row: row["timestamp"])
