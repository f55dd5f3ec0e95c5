// One layer's keys and values. It needs heads.glsl, and the arguments `tiles`, `kv_heads` and `first_track`.
//
// A track holds one key-value head of one slot, as tiles of 32 positions. A tile is its keys, its values and, for i8,
// their scales. Keys are (quads, 32) and values (32, quads), so that neighbouring threads read neighbours in both.
// A track is a ring, in which a tile replaces the one `tiles` before it. Only a windowed layer's ever gets that far.

layout(constant_id = 2) const uint FORMAT = F16;
const uint QUAD_WORDS = FORMAT == F32 ? 4 : FORMAT == F16 ? 2 : 1;

READS_QUADS(1, values)
WRITES(2, uint, new_cache);

// Within this part of the cache; it wraps around for an earlier one.
uint track_of(uint token, uint kv_head) { return tokens[token].slot * kv_heads + kv_head - first_track; }

uint tile_start(uint track, uint position) {
  return (track * tiles + position / TILE % tiles) * 2 * TILE * (QUADS * QUAD_WORDS + uint(FORMAT == I8));
}

// The next two give offsets in words.
uint quad_offset(uint side, uint position, uint quad) {
  return (side == KEYS ? quad * TILE + position % TILE : (TILE + position % TILE) * QUADS + quad) * QUAD_WORDS;
}

uint scale_offset(uint side, uint position) { return 2 * TILE * QUADS + side * TILE + position % TILE; }

// A quad as the cache has it.
struct Stored {
  uvec4 words;
  float step;  // i8 only
};

vec4 decoded(Stored stored) {
  if (FORMAT == F32) return uintBitsToFloat(stored.words);
  if (FORMAT == F16) return vec4(unpackHalf2x16(stored.words.x), unpackHalf2x16(stored.words.y));
  precise vec4 v = vec4(unpack_bytes(stored.words.x)) * stored.step;
  return v;
}

vec4 new_quad(uint side, Head key, uint quad) {
  return side == KEYS ? quad_of(key, quad) : values_quad(key.row, 4 * quad, head_dim);
}

// A quad of a new key, or of the value that goes with it.
Stored encoded(uint side, Head key, uint quad) {
  vec4 v = new_quad(side, key, quad);
  if (FORMAT == F32) return Stored(floatBitsToUint(v), 1);
  if (FORMAT == F16) return Stored(uvec4(pack_f16(v.xy), pack_f16(v.zw), 0, 0), 1);
  uint peak = 0;
  [[loop]] for (uint i = 0; i < QUADS; i++) peak = max(peak, peak_bits(new_quad(side, key, i)));
  vec2 scales = int8_scales(peak);
  return Stored(uvec4(int8_bytes(v, scales.x), 0, 0, 0), scales.y);
}

void store(uint track, uint side, uint position, uint quad, Stored stored) {
  uint tile = tile_start(track, position), at = tile + quad_offset(side, position, quad);
  [[unroll]] for (uint i = 0; i < QUAD_WORDS; i++) new_cache[at + i] = stored.words[i];
  if (FORMAT == I8 && quad == 0) new_cache[tile + scale_offset(side, position)] = floatBitsToUint(stored.step);
}
