// What survives a reload. It stays in the visitor's browser.

const FORMAT = 1;

// Storage throws where a browser forbids it, as in some frames, and when it is full.
export function recall(name) {
  try {
    const { format, ...stored } = JSON.parse(localStorage.getItem(`decoding-lab-${name}`));
    return format === FORMAT ? stored : null;
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    localStorage.setItem(`decoding-lab-${name}`, JSON.stringify({ format: FORMAT, ...value }));
  } catch (error) {
    console.warn("The settings will not survive a reload.", error);
  }
}
