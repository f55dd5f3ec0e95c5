// The order of attention's sums. Tiles of 32 keys are dealt out to 16 splits, tile t to split t % 16. A split's tiles
// make a Share, and the shares are merged in order. None of that depends on the batch, or on the size of the cache.

const uint TILE = 32, SPLITS = 16;

// Of one quad of one head's result.
struct Share {
  float top;    // the highest score
  float total;  // of the weights, each exp(score - top)
  vec4 sum;     // of the weighted values
};
const Share NO_SHARE = Share(LOWEST, 0, vec4(0));

// The factor on a share when its top rises. It is exactly 1 if the top stays, so a tile without keys changes no bit.
float shrink(float top, float new_top) {
  precise float fall = top - new_top;
  return top == new_top ? 1 : exp(max(fall, -200.0));
}

Share merged(Share a, Share b) {
  float top = max(a.top, b.top), of_a = shrink(a.top, top), of_b = shrink(b.top, top);
  precise float total = fma(of_b, b.total, of_a * a.total);
  precise vec4 sum = fma(vec4(of_b), b.sum, of_a * a.sum);
  return Share(top, total, sum);
}

vec4 result_of(Share share) {
  precise vec4 result = share.sum * (1 / share.total);
  return result;
}

// The first position of a split's first tile that is not wholly before `oldest`.
uint split_start(uint split, uint oldest) { return (oldest / TILE + (split - oldest / TILE) % SPLITS) * TILE; }
