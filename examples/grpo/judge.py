"""The judge: reads each chat from a feed of its own, and annotates it with a reward."""

import argparse
from itertools import islice

import collector
from examples.grpo.task import score


def judge(feed_url: str, url: str | None) -> None:
    with (
        collector.subscribe(feed_url, name="judge") as feed,
        collector.Client(url, actor_id="judge") as client,
    ):
        while True:
            episodes = list(islice(feed.episodes(timeout=0.05), 32))
            for episode in episodes:
                chat = [message for turn in episode.steps.get("messages", []) for message in turn]
                client.annotate(episode, reward=score(episode.metadata, chat))
            # The scores are on disk before the ack. So a crash can repeat one, and loses none.
            client.flush()
            feed.ack(episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feed", help="a ZMQ sink for the judge alone, or the NATS sink")
    parser.add_argument("--url", help="the collector's address; by default COLLECTOR_URL")
    args = parser.parse_args()
    judge(args.feed, args.url)


if __name__ == "__main__":
    main()
