"""Train Stable-Baselines3's PPO on CartPole, with the envs in gpupool's workers.

    pip install gymnasium stable-baselines3
    python examples/ppo_cartpole.py

The factory is a closure, and there is no __main__ guard. Training stops once the policy scores over 400.
"""

import argparse
import sys

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from gpupool.vector.sb3 import VecEnv

ROUND = 8192

parser = argparse.ArgumentParser(description="Train PPO on CartPole.")
parser.add_argument("--steps", type=int, default=200_000, help="the most env steps to train for")
parser.add_argument("--target", type=float, default=400, help="the mean return to beat")
arguments = parser.parse_args()


def make_envs(env_id, count):
    def make_env():
        return Monitor(gym.make(env_id))

    return VecEnv([make_env] * count)


torch.set_num_threads(1)  # the network is tiny, and the cores are better spent on the envs
envs, test_envs = make_envs("CartPole-v1", 16), make_envs("CartPole-v1", 20)
test_envs.seed(1000)
model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=1e-3, seed=0, device="cpu")

mean = 0.0
while mean <= arguments.target and model.num_timesteps < arguments.steps:
    model.learn(min(ROUND, arguments.steps - model.num_timesteps), reset_num_timesteps=False)
    mean, _ = evaluate_policy(model, test_envs, n_eval_episodes=20)
    print(f"{model.num_timesteps} steps: mean return {mean:.1f} over 20 episodes", flush=True)

envs.close()
test_envs.close()
if mean <= arguments.target:
    sys.exit(f"The mean return did not pass {arguments.target:g}")
