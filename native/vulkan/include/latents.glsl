// Reads latents in f32 or bf16.

layout(constant_id = 3) const bool IS_BF16 = false;
READS(1, uint, latents);

float latent_at(uint at) { return uintBitsToFloat(IS_BF16 ? latents[at / 2] >> at % 2 * 16 << 16 : latents[at]); }
