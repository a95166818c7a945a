// Where materialized scores lie: [tile, row, key]. Beside them each row has a max for each block
// of keys, or one in all after the softmax pass.

fn stored_row(t: Tile, row: u32) -> u32 { return t.index * ROWS + row; }

// In vectors.
fn stored_quad(t: Tile, row: u32, key: i32) -> u32 {
  return (p.stored.offset >> 4u) + stored_row(t, row) * p.blocks * (KEYS / 4u) + u32(key) / 4u;
}

// In words.
fn stored_max(t: Tile, row: u32, key: i32) -> u32 {
  return (p.row_maxes.offset >> 2u) + stored_row(t, row) * p.blocks + u32(key) / KEYS;
}
