// What is cut off, or written over something else, on the page as it is laid out now.
() => {
  const faults = [], box = (node) => node.getBoundingClientRect(), say = (node) => node.textContent.trim().slice(0, 40);
  const shown = (query, within = document) => [...within.querySelectorAll(query)].filter((node) => box(node).width);
  for (const node of shown("body *:not(svg *), svg text")) {
    const outside = box(node).left < 0 || box(node).right > document.documentElement.clientWidth + 1;
    const scrolls = node instanceof HTMLElement && node.clientWidth && node.scrollWidth > node.clientWidth + 1;
    if (outside || scrolls) faults.push(`cut off: ${node.tagName} ${say(node)}`);
  }
  for (const cell of shown("td").filter((cell) => /^[-+\d.,e%]+$/.test(cell.textContent))) {
    const text = document.createRange();
    text.selectNodeContents(cell);
    if (new Set([...text.getClientRects()].map((line) => line.top)).size > 1) faults.push(`broken: ${say(cell)}`);
  }
  for (const chart of shown("svg")) {
    const labels = shown("text", chart);
    labels.forEach((one, at) => {
      const a = box(one);
      if (Math.max(a.width, a.height) < 9) faults.push(`too small: ${say(one)}`);
      for (const other of labels.slice(at + 1)) {
        const b = box(other);
        const shared = [Math.min(a.right, b.right) - Math.max(a.left, b.left), Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top)];
        if (shared[0] > 1 && shared[1] > 3) faults.push(`overlap: ${say(one)} and ${say(other)}`);
      }
    });
  }
  return faults;
}
