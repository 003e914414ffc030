"""PPO on CartPole: actor processes, a collector, and a learner that trains as they play."""
