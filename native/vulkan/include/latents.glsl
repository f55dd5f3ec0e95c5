// Reads latents in f32 or, if NARROW, in bf16.

layout(constant_id = 3) const bool NARROW = false;
READS(1, uint, latents);

float latent_at(uint at) { return uintBitsToFloat(NARROW ? latents[at / 2] >> at % 2 * 16 << 16 : latents[at]); }
