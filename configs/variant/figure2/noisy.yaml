# @package _global_
model: { gradient_noise: 0.25 }
