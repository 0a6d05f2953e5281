"""Encodes through the VAEs, Gemma and the text connectors of LTX-2, in diffusers' format."""

import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from diffusers import AutoencoderKLLTX2Audio, AutoencoderKLLTX2Video, LTX2TextConnectors
from diffusers.pipelines import ltx2
from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf, resolve_default_image_crf
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from dsv.encoders.encoder import Encoder, SoundSpace, Space, Tensors
from dsv.encoders.model_folder import ModelFolder
from dsv.encoders.networks import Networks, to_half
from dsv.encoders.pixel import from_signed, to_signed
from dsv.errors import UsageError
from dsv.media import Pixels, Size, Sound

_TEXT_TOKENS = 1024
_AUDIO_VAE_STRIDE = 4  # Along both axes of the spectrogram.
# diffusers never encodes sound, so its configuration lacks these two of the makers' settings.
_FOURIER_WINDOW = 1024
_LEAST_MAGNITUDE = 1e-5


class Ltx2Encoder(Encoder):
    def __init__(self, folder: ModelFolder, device: str | None) -> None:
        self._folder = folder
        self._networks = Networks(folder, device)
        self._tokenizing = threading.Lock()
        self._audio_config = folder.config("audio_vae")
        vae, connectors = folder.config("vae"), folder.config("connectors")
        halving = 2 ** sum(vae["spatio_temporal_scaling"])
        frames = vae.get("temporal_compression_ratio") or vae["patch_size_t"] * halving
        side = vae.get("spatial_compression_ratio") or vae["patch_size"] * halving
        files = folder.fingerprint("vae", "audio_vae", "text_encoder", "tokenizer", "connectors")
        self.space = Space(
            name="latent",
            model=folder.name,
            fingerprint=f"ltx-2-1 {files}",
            channels=vae["latent_channels"],
            stride=(frames, side, side),
            text_dim=connectors["video_connector_num_attention_heads"]
            * connectors["video_connector_attention_head_dim"],
            text_tokens=_TEXT_TOKENS,
            side_multiple=side,
            shortest_video=frames + 1,
            frame_step=frames,
            default_frames=121,
            default_size=Size(768, 512),
            default_fps=24,
            sound=SoundSpace(
                rate=self._audio_config["sample_rate"],
                hop=self._audio_config["mel_hop_length"] * _AUDIO_VAE_STRIDE,
            ),
            text_encoder=folder.config("text_encoder").get("model_type"),
        )

    def count_tokens(self, caption: str) -> int:
        return len(self._tokenize(caption).input_ids)

    def encode_text(self, caption: str) -> NDArray[np.floating]:
        return self.encode_caption(caption)["text"]

    def encode_caption(self, caption: str) -> Tensors:
        """The connectors fill the padding with learned rows, so the transformer needs no mask."""
        tokens = self._tokenize(
            caption,
            padding="max_length",
            padding_side="left",
            max_length=_TEXT_TOKENS,
            truncation=True,
            return_tensors="pt",
        ).to(self._networks.device)
        ids, mask = tokens.input_ids, tokens.attention_mask
        gemma = getattr(transformers, self._folder.config("text_encoder")["architectures"][0])
        with self._networks.running("text_encoder", gemma) as network:
            output = network(
                input_ids=ids, attention_mask=mask, output_hidden_states=True, logits_to_keep=1
            )
        with self._networks.running("connectors", LTX2TextConnectors) as connectors:
            video, audio, _ = connectors(torch.stack(output.hidden_states, dim=-1), mask)
        return {"text": to_half(video[0]), "audio_text": to_half(audio[0])}

    def encode_images(self, first: Pixels, last: Pixels | None, frames: int) -> Tensors:
        """Compresses the image as the pipeline does, since the model expects a frame of a video."""
        config = SimpleNamespace(**self._folder.config("text_encoder"))
        quality = resolve_default_image_crf(SimpleNamespace(config=config))
        compressed = apply_image_conditioning_crf(np.ascontiguousarray(first), quality)
        return super().encode_images(compressed, last, frames)

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        video = torch.from_numpy(to_signed(frames))[None]

        def encode(vae: Any) -> Any:  # noqa: ANN401 (diffusers' models have no types)
            latents = vae.encode(video.to(vae.device)).latent_dist.mode()[0]
            mean, deviation = _video_statistics(vae)
            return (latents - mean) / deviation

        return to_half(self._networks.run_vae(AutoencoderKLLTX2Video, encode))

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        def decode(vae: Any) -> Any:  # noqa: ANN401 (as above)
            mean, deviation = _video_statistics(vae)
            latents = (torch.from_numpy(video).to(vae.device) * deviation + mean)[None]
            timestep = latents.new_zeros(1) if vae.config.timestep_conditioning else None
            return vae.decode(latents, timestep).sample[0]

        return from_signed(self._networks.run_vae(AutoencoderKLLTX2Video, decode).numpy())

    def encode_audio(self, samples: NDArray[np.float32]) -> NDArray[np.float16]:
        # The spectrogram has a last frame at the sound's very end, which would add a latent.
        spectrogram = self._log_mel_spectrogram(torch.from_numpy(samples))[None, :, :-1]
        with self._networks.running("audio_vae", AutoencoderKLLTX2Audio) as vae:
            latents = vae.encode(spectrogram.to(vae.device)).latent_dist.mode()
            rows = latents.transpose(1, 2).flatten(2)  # A row holds all channels and mel bins.
            return to_half((rows - vae.latents_mean) / vae.latents_std)

    def decode_audio(self, audio: NDArray[np.float32]) -> Sound:
        with self._networks.running("audio_vae", AutoencoderKLLTX2Audio) as vae:
            rows = torch.from_numpy(audio).to(vae.device) * vae.latents_std + vae.latents_mean
            latents = rows.unflatten(2, (vae.config.latent_channels, -1)).transpose(1, 2)
            spectrogram = vae.decode(latents).sample
        name = self._folder.config("vocoder").get("_class_name")
        if name not in ("LTX2Vocoder", "LTX2VocoderWithBWE"):
            raise UsageError(
                f"{self.space.model} has the vocoder {name}; allowed: LTX2Vocoder, "
                "LTX2VocoderWithBWE"
            )
        with self._networks.running("vocoder", getattr(ltx2, name)) as vocoder:
            samples = vocoder(spectrogram)[0].cpu().numpy()
            return Sound(samples, vocoder.config.output_sampling_rate)

    def _log_mel_spectrogram(self, samples: torch.Tensor) -> torch.Tensor:
        """[2, samples] to [2, time, mel bins]."""
        rate, bins = self._audio_config["sample_rate"], self._audio_config["mel_bins"]
        magnitudes = torch.stft(
            samples,
            _FOURIER_WINDOW,
            self._audio_config["mel_hop_length"],
            window=torch.hann_window(_FOURIER_WINDOW),
            return_complex=True,
        ).abs()
        filters = mel_filter_bank(
            magnitudes.shape[1], bins, 0, rate / 2, rate, norm="slaney", mel_scale="slaney"
        )
        mel = magnitudes.transpose(1, 2) @ torch.from_numpy(filters).float()
        return mel.clamp(min=_LEAST_MAGNITUDE).log()

    def _tokenize(self, caption: str, **options: object) -> Any:  # noqa: ANN401 (untyped class)
        tokenizer = self._networks.processor("tokenizer", transformers.AutoTokenizer)
        with self._tokenizing:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return tokenizer(caption.strip(), **options)


def _video_statistics(vae: Any) -> tuple[torch.Tensor, torch.Tensor]:  # noqa: ANN401 (as above)
    deviation = vae.latents_std / vae.config.scaling_factor
    return vae.latents_mean.view(-1, 1, 1, 1), deviation.view(-1, 1, 1, 1)
