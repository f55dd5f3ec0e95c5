// One layer's keys and values. It needs the arguments `head_dim`, `tiles`, `kv_heads` and `first_track`.
//
// A track holds one key-value head of one slot, as tiles of 32 positions. A tile is its keys, its values and, for i8,
// their scales. Keys are (quads, 32) and values (32, quads), so that neighbouring threads read neighbours in both.
// A track is a ring, in which a tile replaces the one `tiles` before it. Only a windowed layer's ever gets that far.

layout(constant_id = 2) const uint FORMAT = F16;
const uint TILE = 32, KEYS = 0, VALUES = 1;
const uint QUAD_WORDS = FORMAT == F32 ? 4 : FORMAT == F16 ? 2 : 1;

#define QUADS ceiling(head_dim, 4)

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
