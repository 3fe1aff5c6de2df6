"""Runs under a Python that has vLLM 0.35: makes KV events, and publishes them on loopback."""

import json
import random
import sys
import time

import torch
from vllm.distributed.kv_events import KVEventBatch, ZmqEventPublisher
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

BLOCK_SIZE, NUM_BLOCKS = 16, 20_000


def new_manager():
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=8, dtype=torch.float16)
    layers = KVCacheGroup.from_layers({"attention": FullAttentionManager.layer_config(spec)})
    sizes = {"scheduler_block_size": BLOCK_SIZE, "hash_block_size": BLOCK_SIZE}
    config = KVCacheConfig(NUM_BLOCKS, [], [layers])
    return KVCacheManager(config, max_model_len=4096, enable_kv_cache_events=True, **sizes)


def prompts(count):
    """One of 50 shared openings of 1,000 tokens, then about 1,000 more, on five adapters."""
    chance, words = random.Random(0), range(32_000)
    openings = [chance.choices(words, k=1000) for _ in range(50)]
    adapters = [None, *(LoRARequest(f"lora{n}", n, f"adapters/{n}") for n in range(1, 5))]
    for _ in range(count):
        rest = chance.choices(words, k=chance.randint(800, 1200))
        yield chance.choice(openings) + rest, chance.choice(adapters)


def produce(manager, count):
    sha256 = get_hash_fn_by_name("sha256")
    kv_cache_utils.init_none_hash(sha256)
    hasher, sampling = kv_cache_utils.get_request_block_hasher(BLOCK_SIZE, sha256), SamplingParams()
    batches, seconds = [], 0
    for number, (tokens, lora) in enumerate(prompts(count)):
        began = time.process_time()
        request = Request(
            str(number), tokens, sampling, None, lora_request=lora, block_hasher=hasher
        )
        blocks, cached, _ = manager.get_computed_blocks(request)
        manager.allocate_slots(request, len(tokens) - cached, cached, blocks)
        request.num_computed_tokens = len(tokens)
        manager.free(request)
        batches.append(KVEventBatch(time.time(), manager.take_events()))
        seconds += time.process_time() - began
    return batches, seconds


def main(count, endpoint, replay):
    manager = new_manager()
    batches, seconds = produce(manager, int(count))
    publisher = ZmqEventPublisher(0, endpoint, replay, topic="kv")
    # Nobody listens yet, so the subscriber must get these from the replay socket.
    for batch in batches[:100]:
        publisher.publish(batch)
    hashes = (block.block_hash for block in manager.block_pool.blocks if block.block_hash)
    report = {
        "seconds": seconds,
        "events": sum(len(batch.events) for batch in batches),
        "cached": [kv_cache_utils.get_block_hash(key)[-8:].hex() for key in hashes],
    }
    print("report", json.dumps(report), flush=True)
    input()
    for batch in batches[100:]:
        publisher.publish(batch)
    input()
    publisher.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
