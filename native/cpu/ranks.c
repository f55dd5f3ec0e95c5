/* Finding the largest of many scores without sorting them. A score's rank is its `rank_of`. */
#include "engine.h"

/* Settles one bit after another. Counting has no branches, so it goes by vectors. */
int32_t tk_largest(const int32_t *ranks, int count, int place) {
    int64_t found = INT32_MIN;
    for (int bit = 31; bit >= 0; bit--) {
        const int32_t trial = (int32_t)(found + (INT64_C(1) << bit));
        int reaching = 0;
        for (int i = 0; i < count; i++) reaching += ranks[i] >= trial;
        if (reaching >= place) found = trial;
    }
    return (int32_t)found;
}

int32_t tk_largest_sampled(const float *scores, int width, int stride, int place, int32_t *sample) {
    const int count = ceil_div(width, stride);
    for (int i = 0; i < count; i++) sample[i] = rank_of(scores[(size_t)i * stride]);
    return tk_largest(sample, count, place);
}

int tk_list_reaching(int *rows, const float *scores, int first, int end, int32_t least) {
    int count = 0;
    for (int row = first; row < end; row++) {
        rows[count] = row;
        count += rank_of(scores[row]) >= least;
    }
    return count;
}
