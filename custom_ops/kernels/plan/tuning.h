// Every tuned constant, with what it trades. They were measured on an H100 and an H200. The latter
// has 1.4 times the bandwidth and the same processors and L2, so it shows first what is short of
// instructions. None changes a result, beyond the order of a sum. The threads of each norm instance
// are in instances.h.
#pragma once

#include <cstdint>

namespace fused_rope::plan::tuning {

// A thread prefetches into L2 what another, this many threads later, will read: about 64 bytes.
// From twice as far, the data starts to be evicted before its turn.
constexpr uint32_t kThreadsAhead = 40 << 10;

// Memory bounds the plain rotation on usual shapes. L2 bounds it where half a window ends within a
// sector, as it pays for each part of one. Instructions do where few heads share computed angles.
namespace rotate {

// Larger blocks hold a multiprocessor's registers while they drain.
constexpr int kBlockThreads = 128;

// Blocks on a multiprocessor. Eight leave a thread 64 registers, which is enough unless the tables
// are wider than the data or the arithmetic is float64.
constexpr int kBlocks = 8, kBlocksWithWideTables = 6;

// What a thread takes of a row of heads. More spreads its fixed work further, and takes registers.
constexpr int kRowBytes = 64, kMostRowHeads = 8;

// A row with few heads skips the rest, so many at a time. Fewer would take more branches.
constexpr int kHeadsPerStep = 2;

// Where each head is a stream through memory: more at once slow it, and fewer repeat the angles.
constexpr int kStreamedHeads = 8;

// The data of one batch's turn. Read and written, it leaves the tables in any large L2.
constexpr int64_t kTurnBytes = 8 << 20;

// A prefetch pays only where a window has so many slots, and more if it ends within a sector.
// Elsewhere it costs up to a quarter.
constexpr uint32_t kPrefetchLeastSlots = 4, kPrefetchLeastOddSlots = 11;

// Vectors of two elements beat staging only where rows are full and a block has several of them.
constexpr int kUnstagedLeastHeads = 12, kUnstagedWidestHead = 128;

}  // namespace rotate

namespace staged {

constexpr int kBlocks = 10;              // On a multiprocessor, which leaves a thread 48 registers.
constexpr int kTileElements = 4 << 10;   // Larger tiles take longer to start and to drain.
constexpr int kRunElements = 512;        // Of a head's run. Longer ones share their angles less.
constexpr int kEnoughTiles = 512;        // Small work gets smaller tiles, to fill the card.
constexpr int kLeastThreadsOfToken = 8;  // Fewer would meet in the banks of shared memory.
constexpr uint32_t kTilesAhead = kThreadsAhead / rotate::kBlockThreads * 3 / 2;

}  // namespace staged

// On an H100, memory bounds the norm. On an H200, L2 is nine tenths busy in both directions, and
// instructions issue in half of the cycles or more. They are the bound with vectors narrower than
// 16 bytes, with few heads that compute their angles, and in backward across heads, where a block
// waits at a barrier in each step. Elsewhere backward's loop keeps up with a copy, but about 3.5
// microseconds are fixed: each block's sums for the weights, and the kernel that adds those up.
namespace norm {

// A card is *fast* if a multiprocessor's share of the bandwidth is more. An H100's is 25e9, and an
// H200's 36e9. Fast cards gain from long rows and many threads, where the others lose 2 to 4%.
constexpr double kFastBytesPerSecond = 30e9;

// Of the data. Up to *small*, forward waits on latency alone, which is least with one head for each
// thread. From *large*, long rows repay their slower start and end.
constexpr int64_t kSmallBytes = 4 << 20, kSmallBytesWithWideTables = 3 << 20;
constexpr int64_t kMediumBytes = 24 << 20, kLargeBytes = 40 << 20;

// Instances for vectors this narrow are rarely needed. So that one serves every source of angles,
// they copy tables into cells too. instances.h must agree.
constexpr int kCellsForTablesBytes = 4;

// How full rows must be. Absent heads take registers, and in backward instructions too.
constexpr int kLeastRowPercent = 70;

// On 16-bit data, backward with more threads than these keeps fewer of its states in registers.
constexpr int kMostThreadsWithTwoStates = 512, kMostThreadsWithOneState = 640;

// What a resident thread of backward is worth with 0, 1 and 2 states in shared memory. The first
// list is for fast cards from kMediumBytes on. With less data, too few steps repay moving a state.
constexpr float kThreadWorthIfScarce[] = {1, 0.9f, 0.48f}, kThreadWorth[] = {1, 0.7f, 0.4f};

// Copies that bypass L1 leave it to the tables. But they fetch a sector once for each vector that
// asks for it, so they pay only for runs of whole sectors that are this long.
constexpr int kLeastRunBytes = 64;

// Of a piece. Small ones share a multiprocessor, and so hide each other's barriers.
constexpr int kPieceThreads = 128;

// Where parts have at most kFewHeads, batches that share angles are treated as further heads. Only
// a few are, as each is another stream through memory.
constexpr int kFewHeads = 8, kMostBatchesAsHeads = 8;

// A team that fits the warps reduces faster, which is worth padding it while so many threads work.
constexpr uint32_t kLeastBusyPercent = 85;

// Large blocks fill better, share computed angles further, and leave backward fewer rows to add up.
// But all their threads wait for one another: one of 1,024 is taken to be this much slower. Small
// blocks are for tables: in forward, and where backward has barriers.
constexpr uint32_t kLeastBlockThreads = 128, kLeastSmallBlockThreads = 96;
constexpr float kForwardBlockLoss = 0.6f, kBackwardBlockLoss = 0.3f;

// A block this large has a multiprocessor to itself, which backward wants in two cases. Across
// heads, each block leaves a row as long as the weight, and with small blocks those cost work that
// is not large a tenth of its time. And on a card that is not fast, long work gains about 2% if a
// multiprocessor's warps keep in step. Across heads they do. From kLockstepBytes on, a barrier is
// added for that, unless computed angles or float32 tables need the warps to hide their latency.
constexpr uint32_t kLeastLoneBlockThreads = 384;
constexpr int64_t kLockstepBytes = 80 << 20;

// An H100 keeps up with a copy with 512 to 608 staged threads in a block, and not with 320 or 640.
// Two waves of the last win back up to 6%, but only on long work: at 128 MiB they lose as much.
constexpr uint32_t kLeastThreadsOfTwoWaves = 640;
constexpr int64_t kTwoWavesBytes = 176 << 20;

// A step is long enough that it matters little if each section's last block is mostly idle.
constexpr uint32_t kStepThreads = 8192, kLeastStepBlocks = 16;

// Backward's blocks may be a few waves, each of which costs about so many steps to start and end.
constexpr int kMostWaves = 4, kStepsPerWave = 8;

// The data of one batch's turn in forward. Shorter turns scatter the accesses.
constexpr int64_t kTurnBytes = 2 << 20;

// Forward reads its weights while the data arrives, unless tables and more threads than this leave
// no registers for them.
constexpr int kMostThreadsWithEarlyWeights = 768;

// How far ahead threads prefetch. At 5 MiB an H100 loses 3%. A step of more than kLongestStepAhead
// would be evicted before its turn.
constexpr int64_t kBytesAhead = 2 << 20, kLongestStepAhead = 8 << 20;

// A prefetch doubles L2's work. It does not pay where the tables are this large beside the data, as
// their loads keep memory busy. Nor does it in backward with more threads than this and no barrier.
constexpr int kHeavyTablePercent = 50;
constexpr uint32_t kMostThreadsThatPrefetch = 640;

}  // namespace norm

// The kernels that add up gradients: of heads, of tables, and of rows of partial sums.
namespace sums {

constexpr int kHeadsPerThread = 8;   // At least, where there are that many: they repay the sums.
constexpr int kMostBlockSlots = 64;  // Fewer, and the widest head would not fit in the grid.
constexpr int kEnoughBlocks = 1024;  // With fewer, blocks split the heads that share a table's row.

// Adding up rows is mostly latency. A thread has so many loads in flight, and a block takes fewer
// elements until its threads need no second round. Fewer than four would waste sectors.
constexpr int kRowsBlockThreads = 512, kRowsPerThread = 8, kLeastBlockElements = 4;

}  // namespace sums

// Memory bounds the softmax on an H100, and instructions do on an H200: above all dropout's. They
// do on both with short rows, whose threads draw bits for keys that are not there, and with ragged
// ones, whose ends are written in pieces.
namespace softmax {

constexpr int kTileVectors = 4;  // A thread's. A word holds a dropout bit for each of their keys.

// For short rows. Larger blocks wait longer at barriers, and smaller ones waste launches.
constexpr uint32_t kBlockThreads = 128, kLeastBlockThreads = 64;
constexpr uint32_t kMostBackwardThreads = 768;  // Which leaves each 80 registers.

// A row that fits the warps reduces so much faster that a fifth of its threads may idle. A block of
// other rows takes more of them until its warps are this full.
constexpr uint32_t kLeastBusyPercent = 80, kLeastFullPercent = 90;

constexpr uint32_t kPrefetchLeastRaggedKeys = 128;  // Shorter ragged rows keep L2 busy already.
constexpr int kSpansWithDrawnBits = 8;  // Backward keeps their dropout bits, at 3 KiB for each.

// For the mask's gradient: several waves on any card, but each run adds a row of scratch.
constexpr uint32_t kEnoughMaskBlocks = 2048, kMostMaskRuns = 256;

}  // namespace softmax

}  // namespace fused_rope::plan::tuning
