"""Denoises a video's latents with a small random Wan pipeline, on one rank and then split over all.

torchrun --nproc-per-node 2 -m examples.diffusion

A real pipeline, from `WanPipeline.from_pretrained`, is enabled in the same way.
"""

import torch
import torch.distributed as dist
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

import xkern.torch as xk
from examples.common import start_torch_rank

device = start_torch_rank()
torch.manual_seed(0)
transformer = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=64, ffn_dim=256, num_layers=2, text_dim=8)
transformer.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
scheduler = FlowMatchEulerDiscreteScheduler()
pipeline = WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=transformer)
pipeline.set_progress_bar_config(disable=True)
text = torch.randn(1, 7, 8).to(device)


def denoise() -> torch.Tensor:
    noise = torch.Generator().manual_seed(0)  # the same on every rank
    size = {"height": 112, "width": 144, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 1.0}
    return pipeline(prompt_embeds=text, generator=noise, output_type="latent", **size).frames


alone = denoise()
xk.SequenceParallel().enable(pipeline)
split = denoise()
if dist.get_rank() == 0:
    print(f"latents {list(split.shape)}, relative difference {(split - alone).norm() / alone.norm():.1e}")
dist.destroy_process_group()
