// The search runs in a worker, and browsers start none for a page that is opened from a disk.
// There, a hidden frame stands in for it. The theme finds this file by its name.
if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      const frame = Object.assign(document.createElement("iframe"), { hidden: true });
      document.documentElement.append(frame);
      const inner = frame.contentWindow;
      inner.postMessage = (data) => this.dispatchEvent(new MessageEvent("message", { data }));
      const script = Object.assign(inner.document.createElement("script"), { src: url });
      const loaded = new Promise((resolve) => script.addEventListener("load", resolve));
      inner.document.head.append(script);
      this.postMessage = (data) =>
        loaded.then(() => inner.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
}
