"""GRPO with a reward stage: workers sample answers, a scorer rates them, and a trainer learns to count upwards.

The prompt is a digit, and the best answer is the next five, as in 7 -> 8 9 0 1 2. The model is a table of the next
token's logits for each token. Each part is a thread here, and could as well be a job on a machine of its own.
"""

import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np

import batchfeed as bf
from batchfeed.errors import BatchfeedError, QueueClosed

DIGITS, STOP, ANSWER_LENGTH = 10, 10, 5
GROUP_SIZE, GROUPS, MAX_LAG, UPDATES, WORKERS = 8, 8, 2, 30, 4
LEARNING_RATE, CLIP = 20.0, 0.2
SAMPLED = [
    bf.Component("inputs", "int32", [-1]),
    bf.Component("outputs", "int32", [-1], like="inputs"),
    bf.Component("chances", "float32", [-1], like="inputs"),  # Of each output, under the policy that chose it.
]
SCORED = [*SAMPLED, bf.Component("reward", "float32"), bf.Component("advantage", "float32")]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sample(policy: np.ndarray, prompt: int, random: np.random.Generator) -> dict[str, list]:
    tokens = [prompt]
    while len(tokens) <= ANSWER_LENGTH and tokens[-1] != STOP:
        tokens.append(int(random.choice(DIGITS + 1, p=policy[tokens[-1]])))
    return {"inputs": tokens[:-1], "outputs": tokens[1:], "chances": policy[tokens[:-1], tokens[1:]]}


def generate(queue: bf.Queue, raw: bf.Queue, policies: list[np.ndarray], seed: int) -> None:
    random = np.random.default_rng(seed)
    with suppress(QueueClosed):
        while True:
            with queue.reserve(worker=f"worker-{seed}") as ticket:
                prompt = int(random.integers(DIGITS))
                group = [sample(policies[ticket.version], prompt, random) for _ in range(GROUP_SIZE)]
                time.sleep(random.lognormal(-5.5, 1))  # As with a real model, a few answers take far longer.
                ticket.put(group, via=raw)


def score(queue: bf.Queue, raw: bf.Queue) -> None:
    for batch in raw.batches(groups=1):
        is_right = (batch["outputs"] == (batch["inputs"] + 1) % DIGITS) & batch.mask("inputs")
        rewards = is_right.sum(axis=1) / ANSWER_LENGTH
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        columns = {name: batch.rows(name) for name in batch} | {"reward": rewards, "advantage": advantages}
        queue.enqueue_group(columns, key=batch.keys[0])


def train(queue: bf.Queue, raw: bf.Queue, policies: list[np.ndarray]) -> None:
    logits, gradient, rewards, lags = np.zeros((DIGITS, DIGITS + 1)), np.zeros((DIGITS, DIGITS + 1)), [], []
    for batch in queue.batches(groups=GROUPS, max_tokens=128):
        real = batch.mask("inputs")
        inputs, outputs, chances = batch["inputs"][real], batch["outputs"][real], softmax(logits)[batch["inputs"][real]]
        advantages = np.repeat(batch["advantage"], batch.lengths["inputs"])
        ratios = chances[np.arange(len(outputs)), outputs] / batch["chances"][real]
        is_clipped = np.sign(advantages) * (ratios - 1) > CLIP
        weights = advantages * ratios * ~is_clipped / batch.update_lengths["inputs"]
        np.add.at(gradient, inputs, weights[:, None] * (np.eye(DIGITS + 1)[outputs] - chances))
        rewards += batch["reward"].tolist()
        lags += (batch.update - batch.versions).tolist()
        if batch.ends_update:
            logits += LEARNING_RATE * gradient
            gradient[:] = 0
            policies.append(softmax(logits))  # The weights go out first, and then the word that they have.
            queue.publish(batch.update + 1)
            if batch.update % 5 == 0:
                print(f"update {batch.update:2}: mean reward {np.mean(rewards):.2f}, greatest lag {max(lags)}")
            rewards, lags = [], []
            if batch.update == UPDATES:
                queue.close()  # Rollouts that are under way still come. With tokens, it needs the role `produce`.
    raw.close()


def main() -> None:
    client, policies = bf.Client(), [softmax(np.zeros((DIGITS, DIGITS + 1)))]
    queue = client.create_queue(components=SCORED, pacing=bf.Pacing(groups_per_version=GROUPS, max_lag=MAX_LAG))
    raw = client.create_queue(components=SAMPLED)
    with ThreadPoolExecutor(WORKERS + 2) as pool:
        try:
            parts = [pool.submit(generate, queue, raw, policies, seed) for seed in range(WORKERS)]
            parts += [pool.submit(score, queue, raw), pool.submit(train, queue, raw, policies)]
            for part in wait(parts, return_when=FIRST_EXCEPTION).done:
                part.result()
            pacing = queue.info().pacing
            print(f"{pacing.stored} groups were stored, {sum(pacing.lags)} trained on, and {pacing.dropped} dropped")
        finally:
            queue.delete()
            raw.delete()


if __name__ == "__main__":
    try:
        main()
    except BatchfeedError as error:
        raise SystemExit(error) from None
