"use strict";
// Places boxes in layers, from the inputs at the top to the loss at the bottom.

const BOX_HEIGHT = 38, LAYER_HEIGHT = 68, GAP = 18, LANE = 9, MOST_BENDS = 30000;

// Gives each box `x` and `y`, and each edge the `points` that it passes. `boxes` are in the model's order.
function layOut(boxes, edges) {
  boxes.forEach((box, order) => Object.assign(box, {order, layer: 0, above: [], below: [], next: []}));
  for (const edge of edges) {
    // Folding can close a cycle, so an edge against the order is laid out backwards.
    edge.ends = edge.from.order < edge.to.order ? [edge.from, edge.to] : [edge.to, edge.from];
    edge.ends[0].next.push(edge.ends[1]);
  }
  for (const box of boxes) for (const next of box.next) next.layer = Math.max(next.layer, box.layer + 1);
  for (const box of [...boxes].reverse()) {
    if (box.next.length) box.layer = box.next.reduce((low, next) => Math.min(low, next.layer), Infinity) - 1;
  }

  const layers = [];
  const place = item => (layers[item.layer] ??= []).push(item);
  boxes.forEach(place);
  // The long edges that leave one box share a lane for as long as they go the same way.
  const lanes = new Map();
  let bends = 0;
  const span = edge => edge.ends[1].layer - edge.ends[0].layer;
  for (const edge of [...edges].sort((a, b) => span(a) - span(b))) {
    const [top, bottom] = edge.ends;
    if (!lanes.has(top)) lanes.set(top, [top]);
    const lane = lanes.get(top);
    if (bends > MOST_BENDS && lane.length < span(edge)) {
      edge.points = edge.ends;
      continue;
    }
    for (; lane.length < span(edge); bends++) {
      const bend = {layer: top.layer + lane.length, width: 0, order: top.order, above: [], below: []};
      link(lane.at(-1), bend);
      place(bend);
      lane.push(bend);
    }
    link(lane[span(edge) - 1], bottom);
    edge.points = [...lane.slice(0, span(edge)), bottom];
  }

  const rows = layers.filter(Boolean), upwards = [...rows].reverse();
  for (const row of rows) spread(row, row.map(() => 0));
  for (let pass = 0; pass < 16; pass++) {
    const side = pass % 2 ? "below" : "above";
    for (const row of pass % 2 ? upwards : rows) {
      for (const item of row) {
        const pulls = pass < 10 && item[side].length ? item[side] : [...item.above, ...item.below];
        item.wish = pulls.length ? pulls.reduce((sum, other) => sum + other.x, 0) / pulls.length : item.x;
      }
      if (pass < 8) row.sort((a, b) => a.wish - b.wish);
      spread(row, row.map(item => item.wish));
    }
  }
  const bounds = {left: 0, right: 0, top: -BOX_HEIGHT, bottom: rows.length * LAYER_HEIGHT};
  rows.forEach((row, index) => row.forEach(item => {
    item.y = index * LAYER_HEIGHT;
    bounds.left = Math.min(bounds.left, item.x - item.width / 2 - GAP);
    bounds.right = Math.max(bounds.right, item.x + item.width / 2 + GAP);
  }));
  return bounds;
}

function link(top, bottom) {
  top.below.push(bottom);
  bottom.above.push(top);
}

// The positions nearest to `wishes` that keep the row's order and gaps: neighbours that collide move as one block.
function spread(row, wishes) {
  const blocks = [];
  let offset = 0;
  row.forEach((item, i) => {
    if (i) offset += (row[i - 1].width + item.width) / 2 + (row[i - 1].width || item.width ? GAP : LANE);
    item.offset = offset;
    const block = {sum: wishes[i] - offset, count: 1};
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).count >= block.sum / block.count) {
      const last = blocks.pop();
      block.sum += last.sum;
      block.count += last.count;
    }
    blocks.push(block);
  });
  let i = 0;
  for (const {sum, count} of blocks) for (const end = i + count; i < end; i++) row[i].x = sum / count + row[i].offset;
}
